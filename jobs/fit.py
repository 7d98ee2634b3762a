"""spark-submit jobs/fit.py RUN [...], with the arguments of `coldstart fit`."""

from coldstart.cli import main

if __name__ == "__main__":
    main("fit")
