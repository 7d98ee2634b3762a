"""The run folder: where its files are, the manifest that lists them, and how a command changes it safely."""
