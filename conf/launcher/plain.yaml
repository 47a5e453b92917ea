# A sweep's jobs, one after another.
kind: plain
