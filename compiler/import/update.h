// An optimiser's update, which the Python package has traced.

#ifndef COMPILER_IMPORT_UPDATE_H_
#define COMPILER_IMPORT_UPDATE_H_

#include "compiler/import/archive.h"
#include "compiler/import/exported_program.h"
#include "compiler/model.h"

namespace lockstep::pt2 {

// Adds the optimiser's states to the model's program, and the update beside it; see kUpdateModule.
// False after an error has been reported.
bool importUpdate(const Update& update, const Archive& archive, Model& model);

}  // namespace lockstep::pt2

#endif  // COMPILER_IMPORT_UPDATE_H_
