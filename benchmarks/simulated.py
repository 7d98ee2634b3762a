"""Large simulated logs, in the shapes that strain a run."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from coldstart.tools import simulation

# For each shape, the settings that it needs.
SHAPES = {
    "plain": [],
    "skewed": [],  # One skill has 80% of the rows, 20,000 skills have the rest, and one student has 50,000 responses.
    "files": [],  # 200,000 CSV files.
    "systems": ["columns.system=system"],  # 100 systems, which each have all the skills.
    "groups": ["groups=class"],  # A group column with 50,000 values.
}


def write_log(folder: Path, responses: int, shape: str = "plain") -> None:
    pieces = simulation.simulate(responses // 100, 20_000 if shape == "skewed" else 100, responses)
    if shape == "files":
        folder.mkdir(parents=True)
        for number, batch in enumerate(pa.concat_tables(pieces).to_batches(responses // 200_000)):
            pyarrow.csv.write_csv(batch, folder / f"{number}.csv")
        return
    rng = np.random.default_rng(0)

    def shaped(number: int, piece: pa.Table) -> pa.Table:
        if shape == "systems":
            return piece.append_column("system", [np.asarray(piece["student_id"]) % 100])
        if shape == "groups":
            return piece.append_column("class", [rng.integers(50_000, size=len(piece))])
        if shape == "skewed":
            frame = piece.to_pandas()
            frame.loc[rng.random(len(frame)) < 0.8, "skill"] = "the big one"
            if number == 0:
                frame.loc[:49_999, "student_id"], frame.loc[:49_999, "order"] = 0, np.arange(50_000)
            return pa.Table.from_pandas(frame)
        return piece

    simulation.write_simulated((shaped(*one) for one in enumerate(pieces)), str(folder))
