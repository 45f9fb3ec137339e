import json

from hypothesis import example, given
from hypothesis import strategies as st

from ocd.data.training_images import TrainingImages
from ocd.outputs.redaction import redact_paths


@given(st.frozensets(st.integers(0, 2**64 - 1)), st.booleans())
@example(frozenset({255}), True)  # its standard base64 starts with a slash
def test_record_survives_json_and_the_redaction_of_exports(hashes, complete):
    record = TrainingImages("0123456789abcdef", hashes, complete)
    assert (
        TrainingImages.from_json(json.loads(json.dumps(redact_paths(record.to_json())))) == record
    )
