from pathlib import Path

import pyarrow.parquet as pq

from kt_core import schemas
from kt_core.column_names import CLUSTER, RESERVED


def test_a_run_stores_each_table_with_its_schema(finished):
    folder = Path(str(finished.folder))
    stored = {name: schemas.RESULT_TABLES[name] for name in finished.ledger.stages.evaluate.tables}
    assert len(stored) > 15
    for name, schema in (stored | {"parameters": schemas.PARAMETERS}).items():
        assert pq.read_schema(folder / f"{name}.parquet") == schema
    for name, schema in {"responses": schemas.RESPONSES, "predictions": schemas.PREDICTIONS}.items():
        (stored,) = {pq.read_schema(file) for file in (folder / name).iterdir()}
        assert stored.remove(stored.get_field_index("school")) == schema


def test_a_group_cannot_take_the_name_of_a_stored_column():
    assert {*schemas.RESPONSES.names, *schemas.PREDICTIONS.names, CLUSTER} == RESERVED
