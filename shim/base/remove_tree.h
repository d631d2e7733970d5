#pragma once

/* Removes a file or a whole folder, without following links. */
void hvd_tree_erase(const char *path);
