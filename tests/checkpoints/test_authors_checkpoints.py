"""The CODA authors' layout as a MODEL."""

import json
import shutil

import jax
import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file, save_file
from support import compute_relative_error, edit_json, make_image, sample_normal

import ocd
from ocd import UserError
from ocd.checkpoints.loader import ModelLoader
from ocd.cli import main
from ocd.method.factory import get_compute_dtype
from ocd.weights.model_files import ENCODER, UNET


@pytest.fixture
def checkpoint(shared, tmp_path):
    directory = shutil.copytree(
        shared / "reference/coda", tmp_path / "coda", copy_function=shutil.copyfile
    )
    for path in [directory, *directory.rglob("*")]:
        path.chmod(0o755)
    return directory / "checkpoint"


def edit_checkpoint(directory, encoder=(), tensors=(), file=ENCODER, **top_level_options):
    """Updates the config and the tensors of `file`. A value of None removes its key."""

    def merge_options(old, new):
        return {key: value for key, value in (old | dict(new)).items() if value is not None}

    config = merge_options(
        yaml.safe_load((directory / "config.yaml").read_text()), top_level_options
    )
    config["encoder"] = merge_options(config["encoder"], encoder)
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    save_file(merge_options(load_file(directory / file), tensors), directory / file)
    return directory


def assert_same_tensors(actual_directory, expected_directory):
    for file in (ENCODER, UNET):
        actual, expected = load_file(actual_directory / file), load_file(expected_directory / file)
        assert actual.keys() == expected.keys()
        for name, x in expected.items():
            assert (actual[name].shape, actual[name].tobytes()) == (x.shape, x.tobytes()), name


def test_authors_checkpoint_matches_reference_and_round_trips_without_base(
    checkpoint, reference, tmp_path
):
    shutil.rmtree(checkpoint.parent / "base")
    model = ocd.load(checkpoint)
    encoder, (trainable, frozen) = model._loader.encoder, model._loader.encoder_params
    features = jax.jit(encoder.compute_features)(trainable, frozen, {"image": reference["images"]})
    slots = jax.jit(encoder.compute_slots)(trainable, features, reference["slot_noise"]).slots
    assert compute_relative_error(slots, reference["slots"]) < 1e-4
    assert (model.config.sampling.steps, model.config.data.size) == (100, 128)

    model.export(tmp_path / "out")
    assert_same_tensors(tmp_path / "out", checkpoint)
    exported_config, authors_config = (
        yaml.safe_load((f / "config.yaml").read_text()) for f in (tmp_path / "out", checkpoint)
    )
    assert exported_config["encoder"].items() <= authors_config["encoder"].items()


def test_export_keeps_base_hub_id_and_adopts_its_schedule(checkpoint, tmp_path):
    path = checkpoint.parent / "base/scheduler/scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"prediction_type": "v_prediction"}))
    edit_checkpoint(checkpoint, {"slot_epsilon": "1e-6"}, model_id="some/base")
    ocd.load(checkpoint, base=path.parents[1]).export(
        output_directory := tmp_path / "out", merged_unet=True
    )
    config = ocd.load(output_directory).config
    assert (config.base, config.diffusion.prediction) == ("some/base", "v")
    assert (
        config.slots.epsilon == 1e-6
        and "unet" not in ocd.load(output_directory)._loader.pinned_origins
    )
    texts = (
        file.read_text() for file in output_directory.rglob("*.*") if file.suffix != ".safetensors"
    )
    assert not any(str(tmp_path) in text for text in texts)


def test_export_of_a_checkpoint_finds_its_local_base(checkpoint, tmp_path, empty_cache):
    ocd.load(checkpoint).export(tmp_path / "out")
    loader = ocd.load(tmp_path / "out")._loader
    assert loader.config.base.startswith(("./", "~/"))
    assert {"vae", "denoiser"} <= loader.loaded_method.frozen.keys()


def test_sample_scene_builds_concept_library_from_data_directory(checkpoint, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for seed in range(3):
        make_image(seed).save(photos / f"{seed}.png")
    model = ocd.load(checkpoint)
    with pytest.raises(UserError, match="no concept library.*--data"):
        model.sample_scene()
    assert model.sample_scene(data=photos).slots.shape == (4, 24)


TOKENS = sample_normal(1, 4, 24)
LEARNED_INITIALIZATION = {
    "slot_attn.slot_mu": sample_normal(1, 4, 32),
    "slot_attn.slot_log_sigma": None,
}


@pytest.mark.parametrize(
    # `token_slices`: the registers that are unmasked with four slots, and with no slots
    "encoder, tensors, token_slices",
    [
        ({"num_registers": -2}, {}, (slice(4, 77), slice(77))),
        ({"num_registers": 0}, {"negative_tokens": TOKENS}, (slice(0), slice(4))),
        ({"num_registers": 4}, {"register_tokens": TOKENS}, (slice(4), slice(4))),
        (
            {"_target_": "src.model.encoder.LatentSlotDiffusion", "num_registers": None},
            {},
            (slice(0), slice(77)),
        ),
        (
            {"slot_learnable_slot_init": True, "slot_bi_level": True},
            LEARNED_INITIALIZATION,
            2 * [slice(77)],
        ),
    ],
)
def test_authors_checkpoint_round_trips_register_modes_and_slot_initialization(
    checkpoint, tmp_path, encoder, tensors, token_slices
):
    model = ocd.load(edit_checkpoint(checkpoint, encoder, tensors))
    method, trainable, frozen = model._loader.loaded_method
    slots, present = sample_normal(2, 4, 24, seed=1), np.array([[True] * 4, [False] * 4])
    _, (context,) = method.prepare_conditioning(trainable, frozen, slots, present)
    stored_tensors = load_file(checkpoint / ENCODER)
    registers = (
        TOKENS if any("tokens" in name for name in tensors) else stored_tensors["null_embedding"]
    )[0]
    for index, expected in enumerate(
        [np.concatenate([slots[0], registers[token_slices[0]]]), registers[token_slices[1]]]
    ):
        np.testing.assert_array_equal(
            np.asarray(context.tokens)[index, context.key_mask[index]], expected
        )

    model.export(output_directory := tmp_path / "out")
    assert_same_tensors(output_directory, checkpoint)
    written = yaml.safe_load((output_directory / "config.yaml").read_text())["encoder"]
    assert {key: written.get(key) for key in encoder} == encoder


UNET_TENSOR_NAME = "mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight"


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"tensors": {"slot_attn.project_q.weight": None}}, "lacks.*slot_attn.project_q.weight"),
        ({"tensors": {"null_embedding": None}}, "lacks the tensor null_embedding"),
        ({"tensors": {"register_tokens": TOKENS}}, "unknown.*register_tokens"),
        (
            {"tensors": {"slot_attn.slot_mu": sample_normal(1, 4, 32)}},
            "slot_attn.slot_mu in .* has shape",
        ),
        (
            {"tensors": {"slot_attn.pos.pe": sample_normal(1, 4, 8, 8)}},
            "pos.pe in .* is not the grid",
        ),
        ({"tensors": {UNET_TENSOR_NAME: None}, "file": UNET}, f"lacks.*{UNET_TENSOR_NAME}"),
        ({"encoder": {"slot_n_heads": 4}}, "slot_n_heads=4"),
        ({"encoder": {"dino_id": "dinov2_vits14_reg"}}, "dino_id='dinov2_vits14_reg'"),
        ({"encoder": {"_target_": "os.system"}}, "_target_='os.system'"),
        ({"guidance_rescale": 0.7}, "guidance_rescale=0.7"),
        ({"trainable_keys": [".attn2."]}, "trainable_keys="),
        ({"trainable_keys": 3}, "trainable_keys=3"),
        ({"encoder": {"novel_option": True}}, "encoder.novel_option=True"),
    ],
)
def test_load_rejects_mismatched_tensor_or_unsupported_option_by_name(
    checkpoint, tmp_path, changes, message
):
    with pytest.raises(UserError, match=message):
        ocd.load(edit_checkpoint(checkpoint, **changes)).export(tmp_path / "out")
    assert not any(tmp_path.glob("out/*"))


def test_load_never_executes_pickle_or_yaml_tag(checkpoint):
    (checkpoint / ENCODER).rename((checkpoint / ENCODER).with_suffix(".bin"))
    with pytest.raises(UserError, match="never pickles"):
        ocd.load(checkpoint)
    (checkpoint / "config.yaml").write_text(f"!!python/object/apply:os.mkdir ['{checkpoint}/ran']")
    with pytest.raises(UserError, match="is not a config"):
        ocd.load(checkpoint)
    assert not (checkpoint / "ran").exists()


def test_load_ignores_unknown_top_level_keys_with_a_warning(checkpoint, log):
    expected = ocd.load(checkpoint).config
    assert "unknown keys" not in log.text
    config = ocd.load(edit_checkpoint(checkpoint, novel_option=True, defaults=["_self_"])).config
    assert config == expected
    assert "unknown keys ['defaults', 'novel_option']" in log.text


@pytest.mark.parametrize(
    "precision, expected", [(None, "float32"), ("auto", "bfloat16"), ("bfloat16", "bfloat16")]
)
def test_precision_defaults_to_float32_on_an_accelerator(
    checkpoint, monkeypatch, precision, expected
):
    config = ModelLoader(checkpoint, precision=precision).config
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert np.dtype(get_compute_dtype(config)).name == expected


def test_float32_encoder_uses_highest_matmul_precision(checkpoint):
    loader, images = ModelLoader(checkpoint), np.zeros((1, 128, 128, 3), np.uint8)

    def encode_image(trainable, frozen):
        features = loader.encoder.compute_features(trainable, frozen, {"image": images})
        return loader.encoder.compute_slots(trainable, features, np.zeros((1, 4, 32), np.float32))

    program = jax.jit(encode_image).lower(*loader.encoder_params).as_text()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_precision_flag_reaches_the_model(checkpoint, tmp_path):
    assert main(["export", str(checkpoint), f"--out={tmp_path}/out", "--precision=bfloat16"]) == 0
    assert ocd.load(tmp_path / "out").config.precision == "bfloat16"
    with pytest.raises(UserError, match="precision is 'float16'"):
        ocd.load(checkpoint, precision="float16")


def test_pytorch_refuses_an_export_whose_assumed_schedule_is_not_the_bases(checkpoint, tmp_path):
    base = (checkpoint.parent / "base").rename(tmp_path / "moved")
    edit_json(base / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    ocd.load(edit_checkpoint(checkpoint, model_id="./absent")).export(tmp_path / "out")
    with pytest.raises(UserError, match="diffusion.prediction='noise'.*'v'.*again with --base"):
        ocd.pytorch.load(tmp_path / "out", base=base)
