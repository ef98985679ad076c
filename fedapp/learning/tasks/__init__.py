"""The tasks by name. Outside this folder, nothing asks which one it has.

They use only tensors' own methods, so that reading a file does not import torch.
"""

from fedapp.learning.tasks.base import Task
from fedapp.learning.tasks.classification import Classification
from fedapp.learning.tasks.regression import Regression
from fedapp.learning.tasks.survival import Survival
from fedapp.tables.reading.outcomes import Outcome, OutcomeColumns
from fedapp.tables.schema import Schema

# Where the settings name no task, the first that recognises the label is taken.
TASKS: dict[str, type[Task]] = {
    "survival": Survival,
    "regression": Regression,
    "classification": Classification,
}


def task_of(schema: Schema) -> Task:
    return TASKS[schema.task](schema)


def read_outcome(columns: OutcomeColumns) -> Outcome:
    name = columns.chosen_task(TASKS) or next(n for n, t in TASKS.items() if t.recognises(columns))
    return TASKS[name].read(columns, name)
