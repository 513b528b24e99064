"""Where tuning records lie. Readers of logs use these too, without TVM."""

WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"
# In a run folder: every trial, and the schedules that then proved faster inside the model.
ALL_TRIALS, WINNERS = "database", "best"
ALGORITHMS = "algorithms.json"  # beside the records: the choices that gave their kernels
