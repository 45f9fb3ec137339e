"""Image generation from trained runs, through Python and through the command line."""

import logging
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms
from support import (
    make_coda_config,
    make_coda_demo_config,
    make_image,
    make_tiny_config,
    perturb_params,
)

import ocd
from benchmarks.flops import count_flops
from ocd import UserError
from ocd.checkpoints.loader import ModelLoader
from ocd.checkpoints.run_directory import read_config
from ocd.cli import main
from ocd.data.builder import build_dataset
from ocd.data.datasets import find_builder
from ocd.data.sources import synthetic
from ocd.data.views import Views
from ocd.diffusion.samplers import compute_sampler_coefficients
from ocd.inference import concepts, generator, sampling
from ocd.inference.generator import GenerationRequest, Generator, SamplingOptions
from ocd.method.pretrained import load_components
from ocd.runtime.sharding import make_mesh
from ocd.storage import get_cache_directory
from ocd.training import run as training_run
from ocd.visualization import slot_grid

KEY = jax.random.key(0)

jitted_generate_batch = jax.jit(sampling.generate_batch, static_argnums=(0, 6))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = make_tiny_config()
    directory = tmp_path_factory.mktemp("run")
    config.update(steps=30, log_every=30, checkpoint_every=30, eval_every=30, eval_sheets=2)
    config.optimizer.learning_rate.denoiser = 0.05  # so that the slots matter this early
    config.concepts.update(count=4, images=12)
    config.sampling.steps = 3
    ocd.train(config, directory)
    return directory


@pytest.fixture(scope="module")
def model(run):
    return ocd.load(run)


def make_synthetic_image(index, size=16):
    return synthetic.generate_scene("val", size, index).image


@pytest.fixture(scope="module", params=["codit", "cross_attention_dit", "stable_diffusion"])
def untrained(request, tiny_base, tiny_dinov2):
    """A generator of each kind with random weights, and a scene for it."""
    config = {"codit": make_tiny_config, "cross_attention_dit": make_coda_demo_config}.get(
        request.param, partial(make_coda_config, tiny_base, tiny_dinov2, "")
    )()
    components = load_components(config)
    method, finetuned = components.method, components.finetuned
    abstract_params = jax.eval_shape(method.init, KEY, finetuned)
    trainable = perturb_params(
        jax.tree.map(lambda x: np.zeros(x.shape, np.float32), abstract_params), 0.25
    )
    attention = np.eye(3, dtype=np.float32)[:, None, np.arange(8) // 3].repeat(8, axis=1)
    slots = 2 * np.random.default_rng(0).normal(size=(3, method.encoder.out_size))
    scene = ocd.Scene(slots, attention, slots, (16, 16))
    return Generator(
        method, trainable, components.pretrained, SamplingOptions("ddpm", 3, 2.0), make_mesh(1)
    ), scene


def generate_pixels(generator, *requests, **options):
    return np.array(list(generator.generate_images(requests, **options))).astype(int)


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_zero_guidance_weight_equals_unguided_generation(untrained, seed):
    generator, scene = untrained
    method, params = generator.method, (generator.trainable, generator.frozen)
    coefficients = compute_sampler_coefficients(
        "ddpm", method.alphas_cumprod, 3, method.scheduler_options
    )

    def generate_image(weight, guided):
        sampler_inputs = generator._build_sampler_inputs(
            GenerationRequest(scene.emphasise(seed % 3, weight), seed), 3
        )
        request = jax.tree.map(lambda x: x[None], sampler_inputs)
        return jitted_generate_batch(method, *params, request, coefficients, 1.0, guided)

    np.testing.assert_allclose(generate_image(0, True), generate_image(0, False), atol=1e-4)
    assert not np.allclose(generate_image(5, True), generate_image(0, False), atol=1e-3)


def test_generator_does_not_recompile_for_edits_seeds_or_samplers(untrained, caplog):
    generator, scene = untrained
    (unedited,) = generate_pixels(generator, GenerationRequest(scene, 0))
    with jax.log_compiles():
        edits = [scene.without(1), scene.only(2), scene.emphasise(0), scene.swap(0, scene, 1)]
        edits.append(scene.without(0).add(scene, 2))
        others = [
            *generate_pixels(
                generator,
                *(GenerationRequest(edit, 0) for edit in edits),
                GenerationRequest(scene, 1),
            )
        ]
        others += [
            *generate_pixels(
                replace(generator, sampling=SamplingOptions("ddim", 3, 3.0)),
                GenerationRequest(scene, 0),
            )
        ]
    assert not [message for message in caplog.messages if message.startswith("Compiling")]
    assert all((other != unedited).any() for other in others)


def test_generator_output_is_independent_of_removed_slots_and_batch_size(untrained, monkeypatch):
    subject, scene = untrained
    other = replace(scene, slots=scene.slots * [[1], [-3], [1]])
    requests = [
        GenerationRequest(s, 5)
        for s in (scene.without(1), other.without(1), scene.without(1, 2), other)
    ]
    requests.append(GenerationRequest(other, 6))
    alone = generate_pixels(subject, *requests)
    np.testing.assert_array_equal(alone[0], alone[1])
    assert (alone[0] != alone[2]).any()
    monkeypatch.setattr(generator, "get_default_batch_size", lambda: 2)  # as on an accelerator
    assert np.abs(generate_pixels(subject, *requests) - alone).max() <= 1


def test_keep_preserves_pixels_and_conditions_the_sampler(untrained):
    generator, scene = untrained
    edited, images = (
        replace(scene, size=(40, 80)).without(0),
        [make_image(n, 80, 40) for n in (0, 1)],
    )
    first, second = generate_pixels(
        generator, *(GenerationRequest(edited, 0, image) for image in images)
    )
    np.testing.assert_array_equal(first[:, 45:], np.array(images[0])[:, 45:])
    assert np.abs(first - images[0])[:, 35:40].mean() > 10  # slot 0 ends at 30, and its rim at 40
    assert (first != second)[:, :15].any()  # only the preserved latents can tell them apart here


@pytest.mark.parametrize("untrained", ["stable_diffusion"], indirect=True)
def test_guided_passes_share_the_unet_prefix(untrained):
    generator, scene = untrained
    method = generator.method
    inputs = generator._build_sampler_inputs(GenerationRequest(scene, 0), 3)
    inputs = jax.tree.map(lambda x: x[None], inputs)

    def count_step_flops(guided):
        counts = []
        for steps in (1, 2):
            coefficients = compute_sampler_coefficients(
                "ddim", method.alphas_cumprod, steps, method.scheduler_options
            )
            arguments = generator.trainable, generator.frozen, inputs, coefficients, 2.0, guided
            counts.append(count_flops(jitted_generate_batch, method, *arguments))
        return counts[1] - counts[0]

    assert 1.5 < count_step_flops(True) / count_step_flops(False) < 1.95


def test_sampler_projects_context_outside_the_loop(untrained):
    generator, scene = untrained
    method = generator.method
    request = jax.tree.map(
        lambda x: x[None], generator._build_sampler_inputs(GenerationRequest(scene, 0), 37)
    )
    coefficients = compute_sampler_coefficients(
        "ddim", method.alphas_cumprod, 3, method.scheduler_options
    )
    arguments = method, generator.trainable, generator.frozen, request, coefficients, 2.0, True
    equations = jitted_generate_batch.trace(*arguments).jaxpr.eqns
    (loop,) = [equation for equation in equations if equation.primitive.name == "scan"]
    if method.returns_masks:
        return
    token_count = 2 * (37 + (method.learned_tokens or 77))

    def count_projections(equations):
        products = [e for e in equations if e.primitive.name == "dot_general"]
        return sum(e.invars[0].aval.shape == (token_count, scene.slots.shape[1]) for e in products)

    assert count_projections(equations) >= 2 and count_projections(loop.params["jaxpr"].eqns) == 0


def test_generate_takes_a_scene_a_batch_or_a_list(model):
    images = np.stack([make_synthetic_image(0, 24), make_synthetic_image(1, 24)])
    batch = model.encode(images)
    generated = model.generate(batch.without(2), seed=[3, 4])
    assert (generated.shape, generated.dtype) == (images.shape, np.uint8)
    np.testing.assert_array_equal(generated[1], model.generate(batch[1].without(2), seed=4))
    np.testing.assert_array_equal(model.generate(list(batch), keep=images), images)
    slot_images = model.generate_slots(list(batch)).astype(int)
    assert slot_images.shape == (2, 3, 24, 24, 3) and (slot_images[1, 0] != slot_images[1, 2]).any()
    alone = replace(batch[1], present=np.arange(3) == 2)
    assert np.abs(slot_images[1, 2] - model.generate(alone)).max() <= 1
    for invalid_options, message in [
        ({"seed": [1, 2, 3]}, "one for each of the 2"),
        ({"keep": make_synthetic_image(0, 32)}, "one size"),
        ({"sampler": "euler"}, "Choose one of"),
        ({"steps": 0}, "steps is 0"),
        ({"steps": 2.5}, "not a whole number"),
        ({"seed": None}, "not a whole number"),
        ({"step": 2}, "no option step"),
        ({"keep": True}, "takes the original image"),
    ]:
        with pytest.raises(UserError, match=message):
            model.generate(batch, **invalid_options)


def test_generate_rejects_unsupported_models(feature_run, run, tmp_path):
    model = ocd.load(feature_run)
    scene = model.encode(make_image(0))
    for call in (model.generate, model.generate_slots, lambda _: model.sample_scene()):
        with pytest.raises(UserError, match="cannot generate images"):
            call(scene)
    model = ocd.load(copy := shutil.copytree(run, tmp_path / "run"))
    scene, model.config.denoiser.unconditional = model.encode(make_synthetic_image(0)), False
    for call in (
        partial(model.generate, scene, guidance=2),
        partial(model.generate, scene.emphasise(0)),
    ):
        with pytest.raises(UserError, match="denoiser.unconditional=true"):
            call()
    shutil.rmtree(copy / "checkpoints/30")
    with pytest.raises(UserError, match="Load the run again"):
        model.generate(scene)


def test_build_concepts_finds_one_cluster_per_slot_group(run, model):
    centres = 10 * np.eye(4, 8, dtype=np.float32)

    def predict_slots(batch, indices):
        slots = centres[(indices[:, None] + np.arange(3)) % 4] + indices[:, None, None] / 100
        return {"slots": slots.astype(np.float32), "state": slots[..., :2]}

    train = Views(
        build_dataset(find_builder(model.config.data, "train"), get_cache_directory()), 16
    )
    library = concepts.build_concepts(model.config, 30, predict_slots, train, batch_size=8)
    assert len(library.slots) == 12 * 3
    scenes = [library.sample_scene(seed, 16) for seed in range(4)]
    assert all(sorted(scene.slots.argmax(axis=1)) == [0, 1, 2, 3] for scene in scenes)
    assert len({scene.slots.tobytes() for scene in scenes}) == 4


@pytest.mark.parametrize("library_state", ["kept", "deleted", "stale", "damaged"])
def test_sample_scene_reads_or_rebuilds_the_concept_library(run, model, tmp_path, library_state):
    copy = shutil.copytree(run, tmp_path / "run")
    saved, loaded = concepts.read_concepts(ModelLoader(copy)), ocd.load(copy)
    if library_state == "kept":
        loaded.config.data.update(name="folder", dir=str(tmp_path / "gone"))
    elif library_state == "deleted":
        (copy / concepts.FILE).unlink()
    elif library_state == "stale":
        replace(saved, step=np.array(3), slots=saved.slots + 1).write_file(copy)
    else:
        (copy / concepts.FILE).write_bytes(b"half a file")
    np.testing.assert_allclose(
        loaded.sample_scene(7).slots, saved.sample_scene(7, 16).slots, atol=1e-5
    )
    assert concepts.read_concepts(ModelLoader(copy))


def test_render_slot_grid_positions_each_image():
    red, green, blue, black = (Image.new("RGB", (20, 10), c) for c in ("red", "lime", "blue", 0))
    attention = np.eye(2, dtype=np.float32)[:, None].repeat(4, axis=2)
    scene = ocd.Scene(np.ones((2, 1)), attention, np.ones((2, 1)), (10, 20))
    pixels = np.array(slot_grid.render_slot_grid(red, scene, green, [blue, black]))
    left_edges = pixels[
        slot_grid.CAPTION :: len(pixels) // 2, slot_grid.GAP :: slot_grid.TILE + slot_grid.GAP
    ]
    expected = [[(255, 0, 0), (255, 0, 0), (220,) * 3], [(0, 255, 0), (0, 0, 255), (0, 0, 0)]]
    np.testing.assert_array_equal(left_edges, expected)


def test_report_includes_slot_grids(run):
    assert (run / "report.html").read_text().count('alt="slots and their generated images"') == 2


@pytest.fixture
def ocd_on(run, model, tmp_path, monkeypatch):
    """Runs a command on the model, in a directory with in/a.png and in/more/b.png."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ocd, "load", lambda *_, **__: model)  # so that it compiles once
    Path("in/more").mkdir(parents=True)
    Image.fromarray(make_synthetic_image(0, 48)).save("in/a.png")
    Image.fromarray(make_synthetic_image(1, 32)).save("in/more/b.png")
    return lambda line: main([line.split()[0], str(run), *line.split()[1:]])


def read_pixels(path):
    return np.array(Image.open(path))


def test_generate_command_matches_python_api(ocd_on, model, capsys):
    a, b = model.encode("in/a.png"), model.encode("in/more/b.png")
    for flags in ("in", "--mode=slots in", "in --mode=compose --count=2", "--count=2 --seed=5"):
        assert ocd_on(f"generate {flags} --out=out") == 0
    expected = {
        "reconstructions/more/b.png": model.generate(b),
        "slot_pictures/a-2.png": model.generate_slots(a)[2],
        "sheets/a.png": model.sheet("in/a.png"),
        "composed/000001.png": model.generate(replace(ocd.mix([a, b], 1), size=(16, 16)), seed=1),
        "samples/000006.png": model.generate(model.sample_scene(6), seed=6),
    }
    for name, pixels in expected.items():
        np.testing.assert_array_equal(read_pixels(f"out/{name}"), pixels, name)
    assert len(list(Path("out").rglob("*.png"))) == 2 + 6 + 2 + 2 + 2

    Path("in/0.png").write_text("not an image")
    assert ocd_on("generate in --out=other") == 1 and "0.png" in capsys.readouterr().err
    np.testing.assert_array_equal(read_pixels("other/reconstructions/a.png"), model.generate(a))


def test_edit_command_uses_the_slot_indices_of_segment(ocd_on, model):
    assert ocd_on("segment in --out=out") == 0
    masks, a, b = (
        read_pixels("out/masks/a.png"),
        model.encode("in/a.png"),
        model.encode("in/more/b.png"),
    )
    y, x = np.argwhere(masks != a.background)[0]
    n, m, donor = masks[y, x], read_pixels("out/masks/more/b.png")[0, 0], "--from=in/more/b.png"
    edits = {
        f"--remove={n}": a.without(n),
        f"--remove={x},{y}": a.without(n),
        "--remove=background": a.without(a.background),
        f"--extract={n}": a.only(n, a.background),
        "--extract=background": a.only(a.background),
        f"--add={m} {donor}": a.add(b, m),
        f"--swap={n}:0,0 {donor}": a.swap(n, b, m),
        "--background=in/more/b.png": a.with_background(b),
        f"--emphasise={n} --weight=9": a.emphasise(n, 9),
    }
    for flags, scene in edits.items():
        assert ocd_on(f"edit in/a.png --out=new/e.png {flags}") == 0
        np.testing.assert_array_equal(read_pixels("new/e.png"), model.generate(scene), flags)
    assert ocd_on(f"edit in/a.png --out=e.png --remove={n} --keep --variation=2") == 0
    expected = model.generate(a.without(n), keep="in/a.png", seed=2)
    np.testing.assert_array_equal(read_pixels("e.png"), expected)


@pytest.mark.parametrize("suffix", [".tif", ".JPG", ".png", ".webp"])
def test_edit_command_writes_upright_image_without_color_profile(ocd_on, suffix):
    profile, exif = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    make_image(0).save(f"photo{suffix}", exif=exif, icc_profile=profile, compression="tiff_lzw")
    assert ocd_on(f"edit photo{suffix} --out=e{suffix} --emphasise=background --keep") == 0
    edited = Image.open(f"e{suffix}")
    assert edited.size == (40, 60) and ExifTags.Base.Orientation not in edited.getexif()
    assert "icc_profile" not in edited.info


def test_training_survives_a_slot_grid_failure(run, tmp_path, monkeypatch, caplog):
    def raise_out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: allocating 9 bytes")

    monkeypatch.setattr(training_run, "generate_slot_grids", raise_out_of_memory)
    monkeypatch.setattr(logging.getLogger("ocd"), "propagate", True)
    config = read_config(copy := shutil.copytree(run, tmp_path / "run"))
    config.steps, config.concepts.images = 31, 0
    ocd.train(config, copy)
    assert (copy / "checkpoints/31").is_dir() and "no slot grids" in caplog.text


@pytest.mark.parametrize(
    "line, message",
    [
        ("edit in/a.png --out=e.png", "Say what to change"),
        ("edit in/a.png --out=e.png --remove=7", "no object 7. Its overlay shows"),
        ("edit in/a.png --out=e.png --remove=48,0", "outside the image"),
        ("edit in/a.png --out=e.png --add=1", "Give both"),
        ("edit in/a.png --out=in/../in/a.png --remove=0,0", "would replace the input"),
        ("edit in/a.png --out=e --remove=0,0", "ends in one of"),
        ("edit in --out=e.png --remove=0,0", "Give one image"),
        ("generate in --out=out --mode=sample", "takes no images"),
        ("generate --out=out --mode=slots", "takes images"),
        ("generate in/a.png --out=out --mode=compose", "at least two"),
        ("generate in --out=out --count=3", "--count is for"),
        ("generate --out=out --count=0", "count is 0"),
        ("generate in --out=out --guidance=nan", "guidance is nan"),
        ("evaluate --metrics=fid", "must be among"),
    ],
)
def test_commands_reject_invalid_arguments_without_writing_images(ocd_on, capsys, line, message):
    assert ocd_on(line) == 1 and message in capsys.readouterr().err
    assert len(list(Path().rglob("*.png"))) == 2
