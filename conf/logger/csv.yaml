# Lightning's CSVLogger, in the run directory's lightning_logs/csv.
kind: csv
