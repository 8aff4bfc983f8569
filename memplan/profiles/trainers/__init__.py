"""Language-model jobs: the settings of each training library, as the workload that they describe."""
