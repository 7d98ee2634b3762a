"""spark-submit jobs/run.py LOG... --out RUN [...], with the arguments of `coldstart run`."""

from coldstart.cli import main

if __name__ == "__main__":
    main("run")
