"""Every check on a GPU, where the masks that the checks build live on another device than the tensors."""

import pytest
import torch
from torch import nn

from neuraltypes import verify

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


class Decoder(nn.Module):
    def __init__(self, forgets):
        super().__init__()
        self.table, self.head, self.forgets = nn.Embedding(20, 8), nn.Linear(8, 20), forgets

    def forward(self, input_ids, attention_mask, past_key_values=None, position_ids=None):
        x = (self.table(input_ids) * attention_mask[:, -input_ids.shape[1] :, None]).cumsum(1)
        if past_key_values is not None and not self.forgets:
            x = x + past_key_values[0]
        return self.head(x), (x[:, -1:],)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("forgets", "positions", "problems"),
    [
        (False, range(9), []),
        (True, range(9), ["cache_consistency"]),
        (False, [*range(3), *range(6)], ["segment_isolation"]),
    ],
)
def test_the_verdicts_do_not_depend_on_the_device(device, forgets, positions, problems):
    mask = (torch.arange(9) < torch.tensor([[9], [7], [5]])).long()
    inputs = {"input_ids": torch.randint(1, 20, (3, 9)) * mask, "attention_mask": mask}
    inputs["position_ids"] = torch.tensor([[*positions]] * 3)
    report = verify(Decoder(forgets).to(device), inputs, causal=True)
    assert list(report.problems) == problems
    assert report.results["padding_invariance"].status == "passed"
