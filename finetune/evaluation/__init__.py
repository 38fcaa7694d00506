"""The one evaluator, which both a training run and `finetune eval` use."""
