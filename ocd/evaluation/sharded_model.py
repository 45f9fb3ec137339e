"""A model on the evaluation's mesh."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from jax.sharding import Mesh

from ocd.checkpoints.loader import ModelLoader, ModelParams
from ocd.evaluation.data import EvaluationData
from ocd.inference.dataset_predictions import Predict, iterate_predictions
from ocd.inference.encoding import Outputs
from ocd.inference.predict import make_predict
from ocd.inference.scene_encoder import SceneEncoder
from ocd.runtime.sharding import get_replicated_sharding, put_on_devices

PredictFactory = Callable[[int], Predict]  # from a seed; all seeds share one compilation


@dataclass(frozen=True)
class ShardedModel:
    """Replicates parameters on `mesh` on first use, so a denoiser is loaded only if needed."""

    loader: ModelLoader
    mesh: Mesh

    @cached_property
    def encoder_params(self) -> ModelParams:
        return put_on_devices(self.loader.encoder_params, get_replicated_sharding(self.mesh))

    @cached_property
    def method_params(self) -> ModelParams:
        return put_on_devices(self.loader.loaded_method.params, get_replicated_sharding(self.mesh))

    @cached_property
    def scene_encoder(self) -> SceneEncoder:
        """The encoder of `Model.detect` and `Model.track`, on this process's first device."""
        return SceneEncoder(self.loader.config, self.loader.encoder, self.loader.encoder_params)

    def build_encoder_predict(
        self, slot_count: int | None = None, return_features: bool = False
    ) -> PredictFactory:
        predict = make_predict(self.loader.encoder, self.mesh, slot_count, return_features)
        return partial(predict, self.encoder_params)

    def build_method_predict(self, return_features: bool) -> PredictFactory:
        predict = make_predict(
            self.loader.loaded_method.method, self.mesh, features=return_features
        )
        return partial(predict, self.method_params)

    def encode_dataset(self, data: EvaluationData, seed: int) -> Iterator[tuple[int, Outputs]]:
        """Yields each image's index and outputs, at the trained size and slot count."""
        return iterate_predictions(
            self._default_predict(seed), data.views, data.indices, data.batch_size
        )

    @cached_property
    def _default_predict(self) -> PredictFactory:
        return self.build_encoder_predict()
