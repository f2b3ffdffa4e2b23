"""One damaged run does not hide the others, here or in a store."""


def test_a_summary_that_is_nested_too_deeply_is_named_and_passed_over(shell):
    store = shell.root / "store"
    flags = ("--name", "t", "--upload", f"file://{store}")
    damaged, sound = (shell.run("true", *flags).summary["run_id"] for _ in range(2))
    for runs in (shell.home / "runs", store / "t"):
        (runs / damaged / "output.json").write_text("[" * 100_000)

    for command in (["runs"], ["metrics", f"file://{store}"]):
        listed = shell(*command, "--json")
        assert {each["run_id"] for each in listed.objects} == {sound}
        assert damaged in listed.stderr
        assert "nested too deeply" in listed.stderr
