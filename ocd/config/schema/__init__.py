"""Every config key, declared once. `SCHEMA` maps a key's dotted name to its `ConfigKey`."""

from ocd.config.schema.data import DATA_KEYS
from ocd.config.schema.inference import INFERENCE_KEYS
from ocd.config.schema.model import MODEL_KEYS
from ocd.config.schema.objective import OBJECTIVE_KEYS
from ocd.config.schema.training import TRAINING_KEYS

SCHEMA = {
    key.name: key
    for key in (*TRAINING_KEYS, *DATA_KEYS, *MODEL_KEYS, *OBJECTIVE_KEYS, *INFERENCE_KEYS)
}
