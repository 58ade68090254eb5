"""The attention core, and the ops that are thin launchers over it.

An op describes its requests with two device functions, `sizes` and `body` (see `schedules`). The body loads its
queries (`queries`) and sweeps (`sweep`) over one or more runs of keys (`keys`), which applies `scores`, `masks` and
`softmax`. `plan` picks `tiles` and a schedule for the `workload`, compiles and launches; `shares` divides the work;
`output` writes the result, unless `splits` holds it for `merging`.
"""
