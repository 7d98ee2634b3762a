"""The parent of embedded Spark's Python workers. It loads the libraries once, and each worker is forked from it."""

import gc
import sys
from importlib import import_module

_STAGES = ("kt_spark.prepare.write", "kt_spark.evaluate.result_tables")


def main() -> None:
    # Spark puts zipped sources of PySpark first, which would be compiled anew. The installed copy is the same.
    sys.path[:] = [path for path in sys.path if not path.endswith((".jar", "pyspark.zip", "-src.zip"))]
    gc.disable()  # Nothing that is loaded here is garbage.
    import numpy as np
    from pyspark import daemon

    from kt_core.grouping import group_ids

    for name in _STAGES:
        import_module(name)
    group_ids(np.zeros(2))  # The first kernel of a process takes half a second to load.
    gc.freeze()  # Spark collects garbage after every task, which would walk all that was loaded.
    gc.enable()
    daemon.manager()


if __name__ == "__main__":
    main()
