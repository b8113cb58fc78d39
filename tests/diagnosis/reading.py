from torchward.diagnosis.reader import LogReader
from torchward.findings import root_cause


def diagnosis_of(log):
    reader = LogReader("job.log")
    reader.feed(log.encode() if isinstance(log, str) else log)
    return reader.finish()


def answer(log):
    finding = root_cause(diagnosis_of(log).findings)
    return finding.cause if finding else "none"
