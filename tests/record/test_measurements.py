from job_wrapper.record.measurements import measurements


def test_a_huge_key_is_not_copied_into_every_name_below_it():
    leaves = dict.fromkeys(map(str, range(1000)), 1)
    found = measurements({"k" * 100_000: leaves, "read": {"time": 2}}, [])
    assert [measurement.name for measurement in found] == ["read.time"]
