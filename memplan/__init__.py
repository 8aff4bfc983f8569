from memplan.workload import Task, Workload
