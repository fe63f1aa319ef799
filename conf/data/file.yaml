# A CSV, TSV, Parquet, Excel, ARFF or JSON Lines file, or a directory of Parquet parts. See docs/files.md.
_target_: dynens.data.read_table
path: ???  # the file to read
target: ???  # the column to predict: a name, or a 0-based position
task: null  # classification or regression; null: inferred from the target
drop: []  # columns to drop
group: null  # column whose groups stay on one side of every split; null: an ID with repeated values; false: none, not even duplicates
time: null  # the column that orders the rows
missing: []  # additional missing-value markers, such as -200
outputs: null  # precomputed outputs: columns such as score_*, files such as oof/*.csv, or a .npy, .npz or .safetensors file
prediction: null  # the column of the files in `outputs` that has the predictions, or a list; null: inferred
categorical: []  # columns to read as categorical
keep: []  # columns to keep as features, even if they look like IDs

# These are inferred from the file. Set one if an error message asks for it.
encoding: null  # such as utf-8 or cp1251
separator: null  # comma, semicolon, tab, pipe, space, or one character
decimal: null  # point or comma
header: null  # whether the first row contains the column names
dayfirst: null  # whether 01/02/2024 is in February
years: null  # the range of two-digit years, such as [1930,2005]
sheet: null  # the name of the Excel sheet
