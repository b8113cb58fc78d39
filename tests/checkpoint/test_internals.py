from torchdata.stateful_dataloader import StatefulDataLoader

import torchward
from torchward.checkpoint import internals


def test_a_loader_of_an_unknown_torchdata_is_saved_through_its_own_state_dict(tmp_path, monkeypatch, capfd):
    def read(total):
        state = {"loader": (loader := StatefulDataLoader(range(9))), "seen": []}
        batches = (batch for _ in range(1) for batch in loader)
        for _ in torchward.Checkpoints(tmp_path).steps(state, total):
            state["seen"] += next(batches).tolist()
        return state["seen"]

    monkeypatch.setattr(internals, "NEXT_INDICES", internals.NEXT_INDICES + "_renamed")
    monkeypatch.setattr("torchward.findings.debug._ENABLED", True)
    read(2)
    assert read(4) == [0, 1, 2, 3]
    assert "this version of torchdata is not known" in capfd.readouterr().err
