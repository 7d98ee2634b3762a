"""spark-submit jobs/evaluate.py RUN [...], with the arguments of `coldstart evaluate`."""

from coldstart.cli import main

if __name__ == "__main__":
    main("evaluate")
