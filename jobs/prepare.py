"""spark-submit jobs/prepare.py LOG... --out RUN [...], with the arguments of `coldstart prepare`."""

from coldstart.cli import main

if __name__ == "__main__":
    main("prepare")
