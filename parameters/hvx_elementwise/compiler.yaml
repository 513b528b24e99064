# What the compiler may assume, on each architecture.
schedules: [default, vectorised, unrolled]
vectors: [64, 2048]
architectures: [v68, v69, v73, v75]
auto_vectorise: [false, true]
may_alias: [false, true]
