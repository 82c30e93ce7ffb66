from tests.fuzz import model_files, outputs, uploads, user_files

TARGETS = outputs.TARGETS | model_files.TARGETS | user_files.TARGETS | uploads.TARGETS
