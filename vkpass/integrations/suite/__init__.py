"""Suites: their files, running their cases, baselines and shards. Only `execution` needs torch."""
