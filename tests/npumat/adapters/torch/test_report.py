import pytest

from npumat._pytest.fixtures import imposing
from tests.npumat.adapters.torch.support import NPU, Call, nn, offload, report, torch


def test_the_table():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), *(nn.Linear(32, 32) for _ in range(3)))
    model[2].register_forward_hook(lambda *_: None)
    table = report(offload(model, **NPU, skip=["3"]), input=torch.ones(2, 34))
    assert str(table).splitlines() == [
        "layer  device      multiply-adds  bytes  route, or why it is left in torch",
        '0      torch                 768     96  Conv1d is no plain nn.Linear; see layers="all"',
        f"1      emu:rk3588          4,096  {model[1].prepared.nbytes:,}  "
        'float16 x float16 -> float32; inputs rounded as compute="float16" allows',
        '2      torch               4,096  4,096  it has hooks, which only layers="all" keeps',
        "3      torch               4,096  4,096  skip= names it",
        "total: 13,056 multiply-adds, 31.37% offloaded: "
        "68.63% on torch, 31.37% on emu:rk3588 (emulated)",
    ]
    assert table.share == pytest.approx(4096 / 13056)


@pytest.mark.parametrize(
    ("layer", "count"),
    [
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 5 * 8 * (4 * 8 + 2 * 5 + 2 * 16)),
        (nn.LSTM(8, 3), 5 * 4 * 3 * (8 + 3)),
        (Call(lambda x, w: torch.bilinear(x, x, w), w=torch.ones(3, 8, 8)), 5 * 3 * 8 * 8),
        (Call(lambda x, w: x @ w, w=torch.ones(8)), 5 * 8),
        (nn.ReLU(), 0),
    ],
)
def test_it_counts_torchs_fused_layers(layer, count):
    table = report(layer.eval(), torch.ones(1, 5, 8))
    assert (sum(row.multiply_adds for row in table.rows), table.share) == (count, 0)
    assert all("not been offloaded" in row.reason for row in table.rows)


def test_it_leaves_no_hook_behind_even_after_an_error():
    layer = nn.Linear(3, 3)
    with pytest.raises(RuntimeError, match="shapes"):
        report(layer, torch.ones(2, 2))
    assert type(offload(layer, device="emu")) is not nn.Linear


def test_a_view_of_a_parameter_may_be_a_layers_input():
    model = Call(lambda w: model.layer(w.expand(2, -1)), w=torch.ones(1, 4))
    model.layer = nn.Linear(4, 3).requires_grad_(False)
    assert [row[:3] for row in report(model).rows] == [("layer", "torch", 24)]


def test_a_cached_model_is_routed_anew_for_each_device_under_test(monkeypatch):
    class Scores(torch.nn.Linear):
        def forward(self, x):
            q = super().forward(x)
            return q @ q.mT

    monkeypatch.delenv("NPUMAT_DEVICE", raising=False)
    model = offload(Scores(64, 64).eval(), layers="all", compute="float16")
    for name in ("emu", "emu:rk3588"):
        with imposing(name), torch.no_grad():
            rows = report(model, torch.ones(2, 16, 64)).rows
        assert {str(row.device) for row in rows} == {name}
