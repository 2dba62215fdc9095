"""`--aws-secret NAME=ID`: the request names a secret, and each host reads it from Secrets Manager."""

import os
import re
from collections.abc import Iterable, Mapping

from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.values import as_text, literal

# A variable with this and NAME for its name holds the ID.
AWS_SECRET_PREFIX = "BYOC_AWS_SECRET_"


def secret_variables(flags: Iterable[str]) -> dict[str, str]:
    """What a job's environment holds in place of the values."""
    variables = {}
    for flag in flags:
        if not (match := re.fullmatch(r"([A-Za-z_]\w*)=([\w/+=.@:!-]+)", flag, re.ASCII)):
            # The flag is not quoted, in case it holds the secret itself.
            raise JobError("--aws-secret takes NAME=ID, with a secret's name or ARN, as in HF_TOKEN=team/hf.")
        variables[AWS_SECRET_PREFIX + match[1]] = match[2]
    return variables


def read_aws_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    named = {name: it for name, it in variables.items() if name.startswith(AWS_SECRET_PREFIX)}
    ids = {name.removeprefix(AWS_SECRET_PREFIX): it for name, it in named.items()}
    return {name: _read(name, secret_id) for name, secret_id in ids.items()}


def _read(name: str, secret_id: str) -> str:
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    # SageMaker sets AWS_REGION, which boto3 does not read.
    in_arn = re.match(r"arn:[\w-]+:secretsmanager:([\w-]+):", secret_id)
    region = in_arn[1] if in_arn else os.environ.get("AWS_REGION")
    patience = Config(connect_timeout=10, retries={"mode": "standard"})
    try:
        secret = boto3.client("secretsmanager", region, config=patience).get_secret_value(SecretId=secret_id)
    except (BotoCoreError, ClientError) as error:
        raise JobError(
            f"the secret '{secret_id}' cannot be read for {name}: {error} The job's role needs "
            "secretsmanager:GetSecretValue, and a network that reaches the service."
        ) from error
    text: str = secret.get("SecretString", "")
    if not text or "\0" in text:
        raise JobError(f"the secret '{secret_id}' holds no text, so it cannot be the variable {name}.")
    # AWS's console stores a secret as pairs of keys and values.
    pairs = literal(text)
    return as_text(pairs[name]) if isinstance(pairs, dict) and name in pairs else text
