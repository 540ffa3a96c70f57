"""What the commands for jobs, labels and reviews run."""

from typedraft._extraction.extractor import Extractor
from typedraft._extraction.precision import promise, trial_of
from typedraft._jobs.file_job import Extraction, checkpoint_of
from typedraft._jobs.inputs import Input
from typedraft._labels.checking import checked_rows, json_answer
from typedraft._labels.files import read_labels
from typedraft._labels.scoring import Scores
from typedraft._review.export import export
from typedraft._review.job_review import JobReview
from typedraft._review.mistakes import review_with
from typedraft._review.server import ReviewServer
from typedraft._review.static_page import review_of_row, write_page

__all__ = [
    "Extraction",
    "Extractor",
    "Input",
    "JobReview",
    "ReviewServer",
    "Scores",
    "checked_rows",
    "checkpoint_of",
    "export",
    "json_answer",
    "promise",
    "read_labels",
    "review_of_row",
    "review_with",
    "trial_of",
    "write_page",
]
