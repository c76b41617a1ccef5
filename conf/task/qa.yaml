_target_: tot_bench.tasks.qa.task.QA
name: qa
data: null  # a file, directory or Hub dataset; null for 40 built-in, model-written questions
split: null  # of a directory or Hub dataset: its only one, else test
question_column: question  # or, by default: problem, query, prompt...
answer_column: answer  # null if there is none: answers then get no grade
id_column: null  # by default: id or qid
context_column: null  # one column or several, shown above the question; by default: context, passage, body...
choices_column: null  # one column or a list of them; by default: choices, options, A, B... or option_a...
ignore_columns: null  # columns of text that the questions do not need
group_by: null  # columns to break the results down by, such as level,subject
choice_key: auto  # how the answer names a choice: letter, text, or a position from_0 or from_1
shuffle_choices: null  # true or false; null shuffles only if the correct choice always has the same index
answer_type: null  # number, expression, text, choice, choice_set, sequence, set or block; null infers it
answer_format: null  # ends the prompt's sentence "The answer must be ...", such as: a single number
long_answer: false  # true asks for an answer in full, which may take many lines
shots: 0  # few-shot examples shown before each question
shots_data: null  # their file, directory or Hub dataset; null for task.data
shots_split: null  # their split; train, if they come from task.data
match: auto  # or exact, numeric, math, yes_no, choice, judge
tolerance: 0  # for numbers, as a fraction of the reference
max_steps: 16  # the last one finishes the solution
proposals: 3  # steps requested per completion
rubric: null  # weighted criteria for the evaluator, such as {correctness: 2, clarity: 1}
verify: true  # checks the answer's format, never its correctness
prompts: null
instructions: null
system: null

suggests:
  generator: sample
  samples: 3
  evaluator: value
  verdicts: 1
  beam_width: 2
  threshold: 0.25  # a rating of 3 or less
  temperature: 0.7
