import threading

from job_wrapper.web.per_test import TO_THE_END, PerTest
from support.machine import wait_for


def test_only_what_has_changed_or_expired_is_worked_out_again():
    done, expired = [], set()
    kept = PerTest()

    def work(name):
        done.append(name)
        return name

    def ask(**revisions):
        return kept.get("q", revisions, work, TO_THE_END, expired.__contains__)

    ask(a=1, b=1, c=1)
    expired.add("c")

    assert ask(a=1, b=2, c=1) == {"a": "a", "b": "b", "c": "c"}
    assert done == ["a", "b", "c", "b", "c"]


def test_a_page_gets_no_outdated_value_while_a_thread_does_the_rest():
    kept, may_go_on = PerTest(), threading.Event()
    kept.get("q", {"a": 1, "b": 1}, lambda name: "old", TO_THE_END)

    def ask():
        return kept.get("q", {"a": 1, "b": 2}, lambda name: may_go_on.wait(30) and "new", 0)

    assert ask() == {"a": "old"}
    may_go_on.set()
    wait_for(lambda: ask() == {"a": "old", "b": "new"})
