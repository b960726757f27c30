from datetime import timedelta

from rq import Queue, Retry

from jobs import work


def submit_jobs(names: list[str]) -> None:
    queue = Queue(connection=work.client)
    jobs = [queue.enqueue(work.run_job, name, retry=Retry(max=1)) for name in names]
    queue.enqueue_in(timedelta(seconds=1), work.run_job, "delayed")
    dependent_job = queue.enqueue(work.run_job, "dependent", depends_on=jobs[0])
    # One wait must be shorter than redis-py's socket timeout of 5 seconds.
    while not (result := dependent_job.latest_result(timeout=1)):
        pass
    assert result.return_value == "DEPENDENT"
