from tests.fuzz import answers, model_files, user_files

TARGETS = answers.TARGETS | model_files.TARGETS | user_files.TARGETS
