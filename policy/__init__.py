"""Running a model, for the trainer and the evaluator alike. `cipr.trainer` exports its public names."""
