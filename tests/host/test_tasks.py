from tests.host.trees import write_tree
from torchward.host.tasks import TaskLimit, tightest_task_limit


def test_a_machine_that_is_running_out_of_pids_is_the_tightest_limit(tmp_path):
    files = {
        "proc/loadavg": "0.5 0.4 0.3 2/32760 911",
        "proc/sys/kernel/pid_max": 32768,
        "proc/sys/kernel/threads-max": 190000,
    }
    assert tightest_task_limit(write_tree(tmp_path, files)) == TaskLimit("sysctl kernel.pid_max", 32768, 32760)
