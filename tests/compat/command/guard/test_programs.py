def test_programs_that_upload_or_install_are_skipped_and_other_uses_run(home, tmp_path):
    skipped = [
        *("aws s3 sync out s3://b", "gsutil cp a gs://b", "scp a host:b", "ssh host ls", "wandb sync"),
        *("git -C . push origin", "rsync -a out me@host:b", "hf upload a", "pip install -U a", "uv sync"),
        *("scancel 1", "kubectl delete job a", "docker rm a", "sudo shutdown now"),
    ]
    run = ["git rev-parse HEAD", "rsync -a out copy", "hf download a", "pip list"]
    (tmp_path / "bin").mkdir()
    for name in {command.split()[0] for command in skipped}:
        (tmp_path / "bin" / name).write_text(f'#!/bin/sh\necho "ran {name} $*"\n')
        (tmp_path / "bin" / name).chmod(0o755)
    code = f"assert os.system({' && '.join(skipped + run)!r}) == 0"
    output = home.run(code, environment={"PATH": str(tmp_path / "bin")})
    assert [line[4:] for line in output.splitlines() if line.startswith("ran ")] == run
    assert output.count("shardgate: skipped") == len(skipped)
