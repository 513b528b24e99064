operators: [add]
dtype: [int8, float32]
schedules: [default, vectorised, unrolled, tail]
vectors: [1, 16.5, 128, 2048]
auto_vectorise: [false, true]
alignments: [64, 128]
rounds: 7
