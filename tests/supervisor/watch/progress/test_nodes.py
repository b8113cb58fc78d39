from torchward.diagnosis.ranks.state import Collective, RankState
from torchward.supervisor.watch.progress import nodes
from torchward.supervisor.watch.progress.nodes import Nodes, NodeView

STATE = RankState(1, 2, host="b", collectives=[Collective("0", "nccl", 7, "all_reduce", "", True)], frames=[])


def test_a_run_sees_only_the_intact_files_of_its_own_job_and_notices_when_one_stops_changing(tmp_path, monkeypatch):
    Nodes(str(tmp_path), "job", "b").exchange(NodeView([STATE], idle_seconds=3), wait=60)
    Nodes(str(tmp_path), "other", "c").exchange(NodeView([RankState(1, 2)]), wait=60)
    (tmp_path / "live-job-cut.json").write_text('{"ranks": [{"rank"')
    own, view = Nodes(str(tmp_path), "job", "a"), NodeView([RankState(0, 2)])
    own.exchange(view, wait=60)
    assert own.others == [NodeView([STATE], idle_seconds=3)]
    monkeypatch.setattr(nodes, "_SILENT_SECONDS", -60)
    assert [(node.is_over, node.ranks[0].ending) for node in own.others] == [(True, "silent")]
