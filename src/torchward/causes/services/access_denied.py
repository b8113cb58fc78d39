from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.services import TRIES_ELSEWHERE
from torchward.causes.signs import RAISED, certain, likely, possible

_NOT_A_REFUSAL = (*TRIES_ELSEWHERE, "rate limit", "Tunnel connection", "quota exceeded")


def _fixes(situation: Situation) -> Iterator[Fix]:
    def involves(pattern: str, *packages: str) -> bool:
        return bool(situation.find(pattern)) or situation.raised_in(*packages)

    if involves(r"(?i)wandb|W&B|upsert.?bucket|api_key not conf", "wandb/"):
        if involves(r"(?i)403|permission|forbidden"):
            yield Fix("Set `entity` in the script or its configuration, or WANDB_ENTITY, to a team that you belong to.")
        yield Fix("Log in, or set WANDB_API_KEY in the job's environment.", situation.shell("wandb login --relogin"))
        yield from situation.set_variables("Or log offline, and upload later.", WANDB_MODE="offline")
    elif involves(
        r"(?i)gated|hugging.?face|HfHub|Repository Not Found|model identifier|token=True|token passed",
        "huggingface_hub",
    ):
        if situation.says("Not Found", "model identifier"):
            yield Fix(
                "Check the name first. The Hub gives this answer for a wrong name, or a local path that is missing."
            )
        elif involves("(?i)gated|restricted"):
            repository = situation.find(r"Access to (?:model|dataset) ([\w./-]{1,200}) is") or "the repository"
            yield Fix(f"Accept the terms on the page of {repository}, with the account that the token belongs to.")
        yield Fix(
            "Log in where the job runs, or set HF_TOKEN, with a token that has the needed permissions.",
            situation.shell("hf auth login"),
        )
    elif involves(r"(?i)boto|\bS3|AWS|locate credentials|when calling the", "botocore/", "s3fs/"):
        yield Fix(
            "Give the job current credentials: a role, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY under exactly "
            "those names, with AWS_ENDPOINT_URL for a store other than Amazon's. This shows who the job is:",
            situation.shell("aws sts get-caller-identity"),
        )
        yield Fix("Check that this identity may list the bucket, and read or write that key.")
    elif involves(r"(?i)google|gcs|storage\.objects", "google/", "gcsfs/"):
        yield Fix(
            "Give the job's service account a role on the bucket, or log in:",
            situation.shell("gcloud auth application-default login"),
        )
    elif involves("(?i)mlflow", "mlflow/"):
        yield Fix("Set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD.")
    else:
        yield Fix("Give the job a current token or key for that server. A batch job may not see your login.")
        yield Fix("If the file is public, its link may have expired or moved. Upgrade the package that asks for it.")


CAUSE = Cause(
    id="access-denied",
    summary="A server refused the job's credentials, or the job has none.",
    explanation="""A model hub, an object store or an experiment tracker answered 401 or 403. The token is missing from
    the job's environment, has expired, or belongs to an account without access. File permissions play no part.""",
    signs=(
        certain(
            "Cannot access gated repo",
            "Unable to locate credentials",
            "api_key not configured",
            "An error occurred (AccessDenied",
            "You are trying to access a gated repo",
            "is a gated repository",
            "is a gated dataset",
            "GatedRepoError",
            "is restricted. You must",
            "is restricted and you are not in the authorized list",
            "Token is required*but no token found",
            "Invalid user token",
            "Repository Not Found*Invalid username or password",
            "is awaiting a review from the repo",
            "You don't have the rights to create",
            "insufficient authentication scopes",
            "scope(s) are not authorized",
            "is not authorized to perform:",
            "<Code>AccessDenied</Code>",
            "Invalid credentials in Authorization header",
            "No API key configured",
            "API key must be 40 characters long",
            "API key verification failed",
            "An error occurred (403)",
            "An error occurred (401)",
            "An error occurred (ExpiredToken",
            "An error occurred (InvalidAccessKeyId",
            "An error occurred (InvalidToken",
            "An error occurred (SignatureDoesNotMatch",
            "The provided token has expired",
            "The security token included in the request is",
            "AWS Access Key Id you provided does not exist",
            "The request signature we calculated does not match",
            "AWS Error ACCESS_DENIED",
            "PartialCredentialsError",
            "CredentialRetrievalError",
            "SSOTokenLoadError",
            "DefaultCredentialsError",
            "ClientAuthenticationError",
            "AuthorizationPermissionMismatch",
            "does not have storage.* access",
            "code: PERMISSION_ERROR",
            "<Response [401]>",
            "<Response [403]>",
            "returned error 401",
            "returned error 403",
            unless=_NOT_A_REFUSAL,
        ),
        likely(
            *(
                phrase.format(status)
                for status in (401, 403)
                for phrase in ("{} Client Error", "HTTP Error {}", "error code {} != 200", "returned error: {}")
            ),
            "401: Unauthorized",
            "Unauthorized for URL",
            "403: Forbidden",
            "401 Unauthorized",
            "403 Forbidden",
            "401, message=Unauthorized",
            "403, message=Forbidden",
            "PermissionError: Forbidden",
            "PermissionError: Access Denied",
            "exceptions.Forbidden: 403",
            "exceptions.RefreshError",
            "Invalid Credentials, 401",
            "Could not find kaggle.json",
            "It might be because the pipeline is private or gated",
            "It might be because the model is private or gated",
            "Authentication failed for http",
            "could not read Username for http",
            "Cannot retrieve the public link of the file",
            unless=(*_NOT_A_REFUSAL, "HTTP/1.1 40"),
        ),
        likely(
            "permission denied",
            "not logged in",
            "AuthenticationError",
            "Invalid or missing api_key",
            given=("wandb.errors", "wandb: ERROR", "W&B API"),
            unless=(*_NOT_A_REFUSAL, "Errno 13"),
        ),
        likely(
            "AuthenticationError",
            "Invalid API key",
            "Incorrect API key",
            "Invalid token passed",
            "API token is invalid",
            "API key is invalid",
            "requires an API key",
            "MissingApiToken",
            "ClearML is not configured",
            during=(RAISED,),
            unless=(*_NOT_A_REFUSAL, "multiprocessing"),
        ),
        possible("is not a valid model identifier listed on", "Repository Not Found for url", "or cannot be accessed"),
    ),
    fixes=_fixes,
    traits=Trait.SETUP,
    later_errors=r"(?i:wandb|W&B|Can't load|model identifier|download)",
)
