"""On-policy distillation, in which a teacher grades every token of the replies that the student has sampled."""

from dataclasses import replace

from finetune.data.batch import GlobalBatch, MicroBatch
from finetune.models.causal_lm import Forward
from finetune.models.lm_head import TokenOutputs
from finetune.objectives.base import Generate, Metrics, Objective


class Distillation(Objective):
    """The reverse KL divergence from the teacher, over the whole vocabulary, as a mean over the sampled positions."""

    def prepare(self, batch: GlobalBatch, model: Forward, generate: Generate) -> GlobalBatch:
        """Run the teacher up to its LM head. The student's head then computes both models' logits in chunks."""
        assert self.context
        assert self.context.teacher
        taught = zip(batch.micro_batches, self.context.teacher(batch), strict=True)
        own = [replace(each, teacher_hidden=hidden, teacher_head=head) for each, (hidden, head) in taught]
        return replace(batch, micro_batches=own)

    def loss(self, outputs: TokenOutputs, micro_batch: MicroBatch) -> Metrics:
        """Return sums over the reply tokens."""
        assert outputs.teacher_kl is not None
        kl = outputs.teacher_kl.double().sum()
        return {"loss": kl, "kl": kl}
