"""`yoao report`: pages from run folders alone."""

from yoao.cli.options import ReportOptions
from yoao.cli.terminal import say
from yoao.core.errors import InputError
from yoao.report.pages import write_report
from yoao.report.ranking import write_ranking
from yoao.store.run_folder import RunFolder


def run_report(options: ReportOptions) -> None:
    folders = [RunFolder(path.expanduser()) for path in options.folders]
    for folder in folders:
        if folder.has_finished_replacement:
            with folder.locked():
                pass
        if not folder.is_run():
            raise InputError(f"{folder.path} is not a run folder; name one that has a run.json.")
        if not folder.finished:
            raise InputError(f"The run in {folder.path} is not finished; run its command again.")
    if options.out and (len(folders) == 1 or options.out.suffix != ".html"):
        raise InputError("--out names the .html file for a comparison of several run folders.")
    for folder in folders:
        folder.found_finished = True
        with folder.showing():
            write_report(folder)
        say(f"Report: {folder.path / 'report.html'}")
    if len(folders) > 1:
        page = options.out or folders[0].path / "comparison.html"
        for line in write_ranking(folders, page.expanduser()):
            say(line)
        say(f"Comparison: {page}")
