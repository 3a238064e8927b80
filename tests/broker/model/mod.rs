//! Random operations through all three protocols on the same few topics, checked against a plain map
//! of what each reader is owed. `MODEL_SEEDS=100..200` runs those seeds, and `MODEL_SEEDS=7` one.
