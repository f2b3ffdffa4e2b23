"""Settings are filled from flags by name, so a renamed flag or field could be lost in silence."""

from job_wrapper.cli.arguments import Parser
from job_wrapper.cli.running import add_running_flags, settings_from


def test_each_flag_reaches_its_setting(tmp_path):
    given = {
        "backend": "ray",
        "address": "http://127.0.0.1:8265",
        "image": "base",
        "image_repository": "built",
        "start_timeout": 1,
        "retries": 2,
        "retry_delay": 3,
        "upload": f"file://{tmp_path}/",
        "upload_timeout": 4,
        "junit": str(tmp_path / "junit.xml"),
        "summary_file": str(tmp_path / "all.jsonl"),
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    parser = Parser("test")
    add_running_flags(parser)
    settings = settings_from(parser.parse_args([*flags, "--force", "--require-upload"]))
    assert (given | {"force": True, "require_upload": True}).items() <= vars(settings).items()
