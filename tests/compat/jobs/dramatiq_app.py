import dramatiq
from dramatiq.brokers.redis import RedisBroker

from jobs import work

dramatiq.set_broker(RedisBroker(url=work.SERVER_URL))  # type: ignore[no-untyped-call]


# The default backoff of 15 seconds would only make the test slower.
@dramatiq.actor(min_backoff=100)
def run_job(name: str) -> None:
    work.run_job(name)


def submit_jobs(names: list[str]) -> None:
    for name in names[1:]:
        run_job.send(name)
    run_job.send_with_options(args=("delayed",), delay=1000)
    pipeline = run_job.message(names[0]) | run_job.message_with_options(args=("dependent",), pipe_ignore=True)
    pipeline.run()  # type: ignore[no-untyped-call]
