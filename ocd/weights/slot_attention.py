"""The names of Slot Attention's tensors in the CODA authors' checkpoints."""

from ocd.weights.tables import TensorMapping, map_linear, map_norm


def make_name_table(initialization: str) -> list[TensorMapping]:
    """Returns the tensor mappings. The position grid `pos.pe` is computed, and has none."""
    gaussian = [TensorMapping("mean", "slot_mu"), TensorMapping("log_std", "slot_log_sigma")]
    return [
        *map_linear("position", "pos.projection", inputs=(4, 1, 1)),
        *map_norm("feature_norm", "in_layer_norm"),
        *map_linear("feature_mlp_in", "in_mlp.0"),
        *map_linear("feature_mlp_out", "in_mlp.2"),
        *map_norm("input_norm", "norm_inputs"),
        *{"gaussian": gaussian, "learned": gaussian[:1]}.get(initialization, []),
        *map_norm("iteration/slot_norm", "norm_slots"),
        TensorMapping("iteration/query", "project_q.weight", transposed=True),
        TensorMapping("iteration/key", "project_k.weight", transposed=True),
        TensorMapping("iteration/value", "project_v.weight", transposed=True),
        TensorMapping("iteration/gru/input/kernel", "gru.weight_ih", transposed=True),
        TensorMapping("iteration/gru/input/bias", "gru.bias_ih"),
        TensorMapping("iteration/gru/hidden/kernel", "gru.weight_hh", transposed=True),
        TensorMapping("iteration/gru/hidden/bias", "gru.bias_hh"),
        *map_norm("iteration/mlp_norm", "norm_mlp"),
        *map_linear("iteration/mlp_in", "mlp.0"),
        *map_linear("iteration/mlp_out", "mlp.2"),
        *map_norm("out_norm", "out_layer_norm"),
        *map_linear("out", "out_linear"),
    ]
