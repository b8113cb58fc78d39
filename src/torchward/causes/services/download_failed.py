from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.services import TRIES_ELSEWHERE
from torchward.causes.signs import COMMUNICATING, certain, errno, in_frames, likely, possible, winerror

_DOWNLOADING = in_frames(
    "while downloading",
    r"torch/hub\.py|[dD]ownload|urllib/request\.py|:http_get|:get_from_cache|/hf_api\.py|botocore/|gcsfs/",
)
_SURVIVED = (
    *TRIES_ELSEWHERE,
    "thrown while requesting",
    "Trying to resume download",
    "fetching version info",
    "check for updates",
    "checking for updates",
    "the latest version:",
    "version check",
    "Backing off",
    "posthog",
    "sentry",
    "telemetry",
    "analytics",
)
# A server on this machine is a part of the job.
_NOT_A_DOWNLOAD = (
    COMMUNICATING,
    "host=localhost",
    "host=127.0.0.1",
    "host=0.0.0.0",
    "host localhost",
    "host 127.0.0.1",
    *_SURVIVED,
)
_STATUSES = (408, 429, 500, 502, 503, 504)
_BROKE_OFF = r"Incomplete|(?i:read.{0,12}timed? ?out|checksum|hash value|consistency|corrupted|\b50[0234]\b|reset by)"
_HUB = r"(?i)hugging.?face|HfHub|LocalEntryNotFound|cached files|the Hub|transformers/|xet"


def _details(situation: Situation) -> Iterator[str]:
    if host := situation.find(r"host='([\w.-]{1,200})'|(?:url:?|connect to|URL:) ['\"]?https?://([\w.-]{1,200})[/'\"]"):
        yield f"The server was {host}."


def _fixes(situation: Situation) -> Iterator[Fix]:
    on_hub = situation.find(_HUB) or situation.raised_in("huggingface_hub")
    on_wandb = situation.find("wandb") or situation.raised_in("wandb/")
    if situation.find(r"(?i)certificate.verify"):
        yield Fix(
            "Update the certificates, and point SSL_CERT_FILE and REQUESTS_CA_BUNDLE at the file that this prints. "
            "Behind a proxy that inspects traffic, point them at your organization's.",
            situation.shell("pip install -U certifi; python -m certifi"),
        )
    elif situation.find(r"\b429\b|(?i:rate limit|too many (?:requests|users)|quota|SlowDown)"):
        yield Fix("The server limits requests. Wait, and let one process download for all ranks and jobs.")
        if on_hub:
            yield Fix("Log in, which raises the limit.", situation.shell("hf auth login"))
        elif situation.raised_in("torch/hub.py"):
            yield Fix("Set GITHUB_TOKEN, or pass skip_validation=True to torch.hub.load.")
    elif situation.find(r"(?i)proxy|Tunnel"):
        yield Fix("The proxy did not pass the request on. Correct or unset HTTPS_PROXY and HTTP_PROXY.")
    elif situation.find(r"(?i)offline mode is enabled|traffic has been disabled"):
        yield Fix(
            "The file is not in the cache, and downloads are turned off. Unset HF_HUB_OFFLINE and local_files_only."
        )
    elif situation.find(r"\b(?:404|410)\b"):
        yield Fix(
            "The file is no longer at that address. Upgrade the package that asks for it, or correct the address."
        )
    elif situation.find(_BROKE_OFF) and not on_wandb:
        yield Fix("Run it again. If it fails in the same way, first delete the partial file from the cache.")
        if on_hub:
            yield from situation.set_variables("Wait longer for a slow server.", HF_HUB_DOWNLOAD_TIMEOUT="120")
    if situation.on("kaggle"):
        yield Fix("Turn on Internet in the notebook's settings.")
    if on_wandb:
        yield from situation.set_variables("Log offline, and upload later with `wandb sync`.", WANDB_MODE="offline")
        return
    where = "on a login node, since compute nodes often have no network" if situation.on("slurm", "lsf") else "ahead"
    yield Fix(f"Download the files {where}, into a cache that the job can read. If a proxy is needed, set HTTPS_PROXY.")
    if on_hub and not situation.find("(?i)offline mode is|disabled"):
        yield Fix("If your network blocks the Hub, set HF_ENDPOINT to a mirror that you trust.")
        yield from situation.set_variables("Once they are cached, stop asking the server.", HF_HUB_OFFLINE="1")


CAUSE = Cause(
    id="download-failed",
    summary="The job could not fetch something from a server.",
    explanation="""A model, a dataset or a service could not be reached: the machine has no route to the internet, a
    proxy or a certificate is in the way, the server is down or limits requests, or the transfer broke off.""",
    signs=(
        certain(
            "We couldn't connect to",
            "CERTIFICATE_VERIFY_FAILED",
            "429 Client Error",
            "Connection broken: IncompleteRead",
            "cannot find the requested files in the",
            "cannot find the appropriate snapshot folder",
            "There was a specific connection error when trying to load",
            "Consistency check failed: file should be of size",
            "retrieval incomplete: got only",
            "peer closed connection without sending complete message body",
            "Cannot connect to proxy",
            "Unable to connect to proxy",
            "Tunnel connection failed",
            "rate limit exceeded",
            "Too many users have viewed or downloaded this file",
            unless=_SURVIVED,
        ),
        likely(
            *(f"HTTP Error {status}" for status in (404, 410, *_STATUSES)),
            *(f"{status} Server Error" for status in _STATUSES[2:]),
            "Server error 5* for url",
            "Too Many Requests",
            "We had to rate limit your",
            "Max retries exceeded with url",
            "Read timed out. (read timeout",
            "Missing dependencies for SOCKS support",
            "Unknown scheme for proxy URL",
            "CommError: *timed out",
            "HTTPSConnectionPool(host",
            "HTTPConnectionPool(host",
            "HTTPSConnection object at * Failed to",
            "urlopen error",
            "IncompleteRead(",
            "ChunkedEncodingError",
            "NameResolutionError",
            "RemoteDisconnected",
            "Connection aborted.",
            "SSLError",
            "SSLEOFError",
            "ProxyError",
            "httpx.Connect",
            "httpx.Read",
            "httpx.RemoteProtocolError",
            "requests.exceptions.ConnectionError",
            "ClientConnectorError",
            "ClientPayloadError",
            "ServerDisconnectedError",
            "FSTimeoutError",
            "The read operation timed out",
            "The handshake operation timed out",
            "Could not connect to the endpoint URL",
            "timeout on endpoint URL",
            "Connection was closed before we received a valid response",
            "An error occurred (SlowDown)",
            "An error occurred (503)",
            "An error occurred (RequestTimeout)",
            "ConnectionError: Couldn't reach",
            "Couldn't reach the Hugging Face Hub",
            "Couldn't reach server at",
            "OfflineModeIsEnabled",
            "LocalEntryNotFoundError",
            "outgoing traffic has been disabled",
            "An error occurred while downloading using hf_transfer",
            "CAS service error",
            "It looks like there is no internet connection",
            "invalid hash value (expected",
            "Error: File not found or corrupted",
            "NonMatchingChecksumError",
            "RuntimeError: Error downloading",
            "Error: Failed to download",
            "Download failure for",
            "download quota exceeded",
            "The daily quota of the file * is exceeded",
            "Failed to retrieve file url",
            "Run initialization has timed out",
            "Could not resolve host",
            "fatal: unable to access http",
            "Distant resource does not seem to be on",
            "FileDownloadError",
            "URL fetch failure on",
            "ProtocolError: (Connection broken",
            "unable to resolve host address",
            "curl: (#) Failed to connect",
            unless=(*_NOT_A_DOWNLOAD, "unknown url type", errno(2), errno(13), errno(24), errno(28)),
        ),
        likely(
            *map(errno, (101, 104, 110, 111, 113)),
            *map(winerror, (10054, 10060, 10061)),
            "gaierror",
            "timed out",
            "404 Client Error: Not Found",
            "the client has been closed",
            during=(_DOWNLOADING,),
            unless=_NOT_A_DOWNLOAD,
        ),
        possible("make sure you don't have a local directory with the same name"),
    ),
    fixes=_fixes,
    details=_details,
    restart_helps=True,
    traits=Trait.SETUP,
    follows=("access-denied", Trait.FAILED_WRITE),
    later_errors=r"^LookupError|(?i:download|Can't load|not found)",
)
