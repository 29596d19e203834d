// Device compilers come without system headers.
#pragma once

typedef decltype(sizeof(0)) size_t;
