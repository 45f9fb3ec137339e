"""The public interface of a trained model: `ocd.load` and `Model`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from ocd.checkpoints.loader import ModelLoader, ModelParams
from ocd.config.validation import MAX_SEED, check_integer, require_condition
from ocd.data.images import to_image
from ocd.inference.detected_object import DetectedObject
from ocd.inference.generator import (
    Generator,
    SamplingOptions,
    build_generation_requests,
    resolve_sampling_options,
)
from ocd.inference.inputs import ImageLike, is_image_batch, is_single_scene, to_image_sequence
from ocd.inference.scene_encoder import SceneEncoder
from ocd.inference.tracked_scene import TrackedScene
from ocd.masks.options import MaskOptions, resolve_mask_options
from ocd.method.method import Method
from ocd.outputs.hashing import hash_arrays
from ocd.runtime import distributed
from ocd.runtime.sharding import make_mesh
from ocd.scene import Scene, unbatch_scenes
from ocd.storage import is_bucket, to_path
from ocd.visualization.overlays import render_numbered_overlay
from ocd.visualization.slot_grid import generate_slot_grid

if TYPE_CHECKING:  # these are slow to import, and masks need none of them
    from ocd.evaluation.request import EvaluationRequest
    from ocd.evaluation.results import Results
    from ocd.inference.concepts import Concepts


def load(
    folder: str | os.PathLike[str],
    backbone: str | None = None,
    base: str | None = None,
    *,
    precision: str | None = None,
    step: int | None = None,
    trust_code: bool = False,
) -> "Model":
    """Loads a trained model.

    Args:
        folder: A run directory, an export or a CODA authors' checkpoint. The last two may be
            `hf://owner/name`.
        backbone: Hub id or directory of the pretrained backbone, if it has moved since training.
        base: Hub id or directory of the Stable Diffusion base model, if it has moved.
        precision: "float32", "bfloat16" or "auto". Defaults to the run's own, and to "float32"
            for the authors' checkpoints.
        step: The step of one of a run's checkpoints. Defaults to the latest.
        trust_code: Whether to import the modules that the model's config names by import path.

    Raises:
        UserError: If there is no valid checkpoint of `step`, or the config names an import path
            and `trust_code` is False. Nothing has been imported then.

    Example:
        >>> model = ocd.load("runs/demo")
        >>> scene = model.encode("photo.jpg")
    """
    distributed.initialize_distributed()
    return Model(ModelLoader(folder, backbone, base, precision, step=step, trust_code=trust_code))


class Model:
    """A trained model that encodes images to slots and generates images from slots.

    Create one with `ocd.load`. The denoiser and the VAE are loaded on first use.

    Args:
        loader: The loader of the model's config and weights.

    Attributes:
        config: The model's config.
        step: The training step of the weights.
        run: The run directory, or None for an export or an authors' checkpoint.
        scene_encoder: The compiled encoder, which the commands call with batches of files.

    Example:
        >>> model = ocd.load("runs/demo")
        >>> reconstruction = model.generate(model.encode("photo.jpg"))
    """

    def __init__(self, loader: ModelLoader) -> None:
        self.config = loader.config
        self.step = loader.step
        self.run = loader.run_directory
        self._loader = loader
        self.scene_encoder = SceneEncoder(loader.config, loader.encoder, loader.encoder_params)
        self._concept_libraries: dict[Any, Concepts] = {}

    @property
    def fingerprint(self) -> str:
        """A hash of the encoder's trained and fitted weights, which a run shares with its export.

        Example:
            >>> is_same_model = model.fingerprint == ocd.load("runs/copy").fingerprint
        """
        trainable, frozen = self._loader.encoder_params
        return hash_arrays([trainable, frozen.get("projection")])

    @property
    def params(self) -> ModelParams:
        """All Flax parameters, as the named tuple `(trainable, frozen)` that `method` takes.

        Each tree is a dictionary by component. `frozen` has the pretrained and the fitted parts.
        The first access reads the denoiser and the VAE.

        Example:
            >>> trainable, frozen = model.params
            >>> slot_attention_params = trainable["slots"]
        """
        return self._loader.loaded_method.params

    @property
    def method(self) -> Method:
        """The model's pure functions, which take `params` and work under `jax.jit` and `jax.grad`.

        The first access reads the denoiser and the VAE.

        Example:
            >>> batch = {"image": images}  # uint8 [batch, data.size, data.size, 3]
            >>> inputs = model.method.sample_random_inputs(key, jnp.arange(len(images)))
            >>> loss, metrics = model.method.compute_loss(*model.params, batch, inputs)
        """
        return self._loader.loaded_method.method

    def encode(
        self,
        image: ImageLike | Sequence[ImageLike],
        *,
        start: Scene | None = None,
        slots: int | str | None = None,
        seed: int = 0,
        resolution: int | None = None,
        refine: bool | None = None,
    ) -> Scene:
        """Encodes an image, or a batch of images of one size, to slots and masks.

        Args:
            image: A path, a PIL image, or an array [height, width, channels] of uint8 or of floats
                in [0, 1]. A list of those, or a 4-D array, gives a batched scene.
            start: The previous frame's scene, whose slots this one's continue, in the same order.
            slots: The slot count; defaults to the trained one. With "auto", redundant slots are
                merged, and are False in `scene.present`.
            seed: Seed of the slots' initial noise, which all images share.
            resolution: The short side of the encoder's input, in pixels; defaults to the config's.
                The image is stretched to the nearest aspect ratio of 1, 4:3, 16:9 and 3.
            refine: Whether to fit the masks to the image's edges; defaults to the config's.

        Example:
            >>> scene = model.encode("frame_0.jpg")
            >>> next_scene = model.encode("frame_1.jpg", start=scene)
        """
        masking = self.resolve_masking(slots, seed, resolution=resolution, refine=refine)
        scene = self.scene_encoder.encode_scene(
            to_image_sequence(image), masking, seed, start, has_explicit_slots=slots is not None
        )
        return scene if is_image_batch(image) else scene[0]

    def detect(
        self,
        image: ImageLike,
        *,
        slots: int | str | None = None,
        seed: int = 0,
        resolution: int | None = None,
        refine: bool | None = None,
    ) -> list[DetectedObject]:
        """Finds an image's objects, and returns them by decreasing score.

        Args:
            image: One image, in any form that `encode` accepts.
            slots: As in `encode`.
            seed: As in `encode`.
            resolution: As in `encode`.
            refine: As in `encode`.

        Example:
            >>> boxes = [found.box for found in model.detect("photo.jpg") if found.score > 0.5]
        """
        from ocd.inference.detection import detect_objects

        require_condition(
            not is_image_batch(image), "detect takes one image, not a batch. Call it for each."
        )
        masking = self.resolve_masking(slots, seed, resolution=resolution, refine=refine)
        return detect_objects(self.scene_encoder, to_image(image), masking, seed)

    def track(
        self,
        frames: str | os.PathLike[str] | Iterable[ImageLike],
        *,
        stride: int = 1,
        slots: int | str | None = None,
        seed: int = 0,
        resolution: int | None = None,
        refine: bool | None = None,
    ) -> Iterator[TrackedScene]:
        """Yields a scene for each frame of a video, whose `labels` are ids that persist.

        Args:
            frames: The path of a video file, an animated image or a directory of frames; an array
                [frames, height, width, channels]; or an iterable of images, in any form that
                `encode` accepts. They are read as the scenes are consumed.
            stride: Only frames 0, `stride`, 2 * `stride` and so on are tracked.
            slots: As in `encode`.
            seed: As in `encode`.
            resolution: As in `encode`.
            refine: As in `encode`.

        Raises:
            UserError: At the call, for an invalid argument or a file with no readable frame. For a
                truncated or damaged video, after the scenes of its readable frames.

        Example:
            >>> labels = [scene.labels for scene in model.track("clip.mp4", stride=2)]
        """
        from ocd.inference.video_inputs import open_frames, track_images

        masking = self.resolve_masking(slots, seed, resolution=resolution, refine=refine)
        return track_images(self.scene_encoder, open_frames(frames, stride), masking, seed)

    def overlay(self, image: ImageLike, **options: Any) -> Image.Image:
        """Renders the image tinted by slot, as `ocd segment` does.

        Args:
            image: One image, in any form that `encode` accepts.
            **options: The keyword arguments of `encode`.

        Example:
            >>> model.overlay("photo.jpg", slots="auto").save("overlay.png")
        """
        image = to_image(image)
        return render_numbered_overlay(image, self.encode(image, **options).labels)

    def generate(
        self,
        scene: Scene | Sequence[Scene],
        *,
        seed: int | Sequence[int] = 0,
        keep: ImageLike | Sequence[ImageLike] | None = None,
        **sampling: Any,
    ) -> UInt8[np.ndarray, "*b H W 3"]:
        """Generates an image from a scene's slots, at the size of the encoded image.

        Args:
            scene: A scene. A batched scene, or a list of scenes, gives a batch of images.
            seed: Seed of the diffusion noise: one for all scenes, or one for each.
            keep: The original image, or one for each scene. Its pixels outside the edited region
                are preserved.
            **sampling: `sampler`, `steps` and `guidance`; each defaults to the config's.

        Example:
            >>> pixels = model.generate(model.encode("photo.jpg"), seed=1, steps=20)
        """
        sampling_options = resolve_sampling_options(self.config, **sampling)
        requests = build_generation_requests(self.config, unbatch_scenes(scene), seed, keep)
        generated = self.build_generator(sampling_options).generate_images(requests)
        images = np.stack([np.asarray(image) for image in generated])
        return images[0] if is_single_scene(scene) else images

    def generate_slots(
        self, scene: Scene | Sequence[Scene], *, seed: int = 0, **sampling: Any
    ) -> UInt8[np.ndarray, "*b k H W 3"]:
        """Generates one image from each slot alone.

        Args:
            scene: A scene. A batched scene, or a list of scenes, adds a leading batch axis.
            seed: Seed of the diffusion noise, which all slots share.
            **sampling: As in `generate`.

        Example:
            >>> slot_images = model.generate_slots(model.encode("photo.jpg"))
        """
        generator = self.build_generator(resolve_sampling_options(self.config, **sampling))
        images = np.array(
            [list(generator.generate_slot_images(single, seed)) for single in unbatch_scenes(scene)]
        )
        return images[0] if is_single_scene(scene) else images

    def sheet(self, image: ImageLike, *, seed: int = 0, **sampling: Any) -> Image.Image:
        """Renders a grid of the image, each slot's mask and image, and the reconstruction.

        Args:
            image: One image, in any form that `encode` accepts.
            seed: Seed of the slots' initial noise and of the diffusion noise.
            **sampling: As in `generate`.

        Example:
            >>> model.sheet("photo.jpg").save("grid.png")
        """
        generator = self.build_generator(resolve_sampling_options(self.config, **sampling))
        image = to_image(image)
        return generate_slot_grid(generator, image, self.encode(image, seed=seed), seed)

    def sample_scene(self, seed: int = 0, data: Any = None) -> Scene:
        """Samples a scene with one slot from each cluster of the run's concept library.

        Args:
            seed: Seed of the choice of slots.
            data: A dataset directory whose training images replace the run's own library.

        Example:
            >>> pixels = model.generate(model.sample_scene(seed=3))
        """
        from ocd.inference.concepts import load_concepts

        check_integer("seed", seed, 0, MAX_SEED)
        if data not in self._concept_libraries:
            resolve_sampling_options(self.config)  # raises if the model cannot generate images
            self._concept_libraries[data] = load_concepts(
                self._loader, self.config.data, make_mesh(1), data
            )
        return self._concept_libraries[data].sample_scene(seed, self.config.data.size)

    def evaluate(
        self, *dataset_args: Any, out: Any = None, overwrite: bool = False, **options: Any
    ) -> dict[str, float]:
        """Returns metrics by name: by default, of segmentation on the run's held-out images.

        Args:
            *dataset_args: `dataset`, `data` and `split`, if they are given by position.
            out: A directory to save the results in. By default nothing is saved.
            overwrite: Whether to replace conflicting files in `out`.
            **options: The flags of `ocd evaluate`, such as `metrics`, `images` and `seeds`.

        Example:
            >>> model.evaluate(dataset="coco", data="coco", images=500)["fg_ari"]
        """
        from ocd.evaluation.request import EvaluationRequest

        results = self.run_evaluation(EvaluationRequest(*dataset_args, **options))
        if out and distributed.is_primary_process():
            results.save_files(to_path(out), overwrite)
        return results.summarize_scores()

    def export(self, out: Any, merged_unet: bool = False, overwrite: bool = False) -> None:
        """Writes the model in the format that `ocd.pytorch.load` reads.

        Args:
            out: A local output directory.
            merged_unet: Whether to add a complete UNet that diffusers loads.
            overwrite: Whether to replace conflicting files in `out`.

        Example:
            >>> model.export("exports/demo")
        """
        from ocd.export.writer import write_export

        require_condition(
            not is_bucket(out), "An export needs a local directory. A bucket can be mounted."
        )
        write_export(self._loader, to_path(out), merged_unet, overwrite)

    def run_evaluation(self, request: "EvaluationRequest") -> "Results":
        """Runs an evaluation, and returns its protocol and per-image metrics.

        Args:
            request: The options of `evaluate`.

        Example:
            >>> model.run_evaluation(EvaluationRequest(images=100)).protocol
        """
        from ocd.evaluation.runner import EvaluationRunner

        return EvaluationRunner(self._loader, request).run_evaluation()

    def build_generator(self, sampling: SamplingOptions) -> Generator:
        """Returns a single-device generator, which yields images one at a time.

        Args:
            sampling: The sampler, its step count and the guidance scale.

        Example:
            >>> generator = model.build_generator(resolve_sampling_options(model.config))
            >>> images = generator.generate_slot_images(scene, seed=0)
        """
        return Generator(*self._loader.loaded_method, sampling, make_mesh(1))

    def resolve_masking(
        self, slots: int | str | None = None, seed: int = 0, **options: Any
    ) -> MaskOptions:
        """Validates the options of `encode`, and returns them with the config's defaults.

        Args:
            slots: As in `encode`.
            seed: As in `encode`.
            **options: `resolution` and `refine`, as in `encode`.

        Example:
            >>> slot_count = model.resolve_masking("auto").slots
        """
        check_integer("seed", seed, 0, MAX_SEED)
        return resolve_mask_options(
            self.config, self.scene_encoder.backbone_shape, slots, **options
        )
