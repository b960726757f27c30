from celery import Celery

from jobs import work

app = Celery(broker=work.SERVER_URL, backend=work.SERVER_URL)
run_job = app.task(name="run_job", autoretry_for=[RuntimeError], default_retry_delay=0.1)(work.run_job)


def submit_jobs(names: list[str]) -> None:
    for name in names[1:]:
        run_job.delay(name)
    run_job.apply_async(["delayed"], countdown=1)
    assert (run_job.si(names[0]) | run_job.si("dependent"))().get(timeout=120) == "DEPENDENT"
