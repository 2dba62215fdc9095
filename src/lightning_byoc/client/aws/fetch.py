"""`byoc fetch`: download a job's model and its other output."""

from collections.abc import Sequence
from pathlib import Path

from botocore.exceptions import ClientError

from lightning_byoc.client.aws.account import Account, aws_command, error_code, named_job_parser, split_uri
from lightning_byoc.client.aws.follow import ENDINGS, status_of
from lightning_byoc.sagemaker.failure import JobError


@aws_command
def main(arguments: Sequence[str]) -> int:
    description = "Download a job's model and output, or those of a search's best trial."
    parser = named_job_parser("fetch", description)
    parser.add_argument("--output-dir", type=Path, metavar="DIR", help="default: runs/JOB")
    options = parser.parse_args(arguments)
    account = Account(options.region)
    job = account.describe_training(options.job)
    name, output = job["TrainingJobName"], job["OutputDataConfig"]
    if status_of(job) not in ENDINGS:
        raise JobError(f"{name} is still running. Its files appear when it ends, which `byoc logs` shows.")
    model = job.get("ModelArtifacts", {}).get("S3ModelArtifacts", "").rstrip("/")
    uri = f"{model.rpartition('/')[0]}/" if model else f"{output['S3OutputPath'].rstrip('/')}/{name}/output/"
    bucket, prefix = split_uri(uri)
    is_packed = output.get("CompressionType") != "NONE"
    keys = [f"{prefix}model.tar.gz", f"{prefix}output.tar.gz"] if is_packed else account.keys_under(uri)
    folder, fetched = (options.output_dir or Path("runs", name)).resolve(), []
    for key in keys:
        if not (file := (folder / key.removeprefix(prefix)).resolve()).is_relative_to(folder):
            raise JobError(f"the object '{key}' would land outside {folder}.")
        try:
            account.client("s3").head_object(Bucket=bucket, Key=key)
        except ClientError as error:
            if error_code(error) != "404":
                raise
            continue
        file.parent.mkdir(parents=True, exist_ok=True)
        # This replaces an earlier file only once the new one is complete.
        account.client("s3").download_file(bucket, key, str(file))
        fetched.append(file)
        print(file, flush=True)
    if not fetched:
        raise JobError(f"{name} is {status_of(job).lower()}, and left no files in {uri}")
    return 0
