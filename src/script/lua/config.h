/* Overrides luaconf.h. Each of Lua's source files includes this as LUA_USER_H. */

/* unwind.rs: errors unwind the stack, because longjmp would skip the destructors of Rust frames. */
__attribute__((noreturn)) void larder_lua_throw(void);
int larder_lua_catch(void (*function)(lua_State *, void *), lua_State *state, void *argument);

#undef luai_jmpbuf
#define luai_jmpbuf int

#undef LUAI_THROW
#define LUAI_THROW(L, jump) larder_lua_throw()

/* Its only use is in luaD_rawrunprotected, where `statement` is f(L, ud). */
#undef LUAI_TRY
#define LUAI_TRY(L, jump, statement) \
    if (larder_lua_catch(f, L, ud) && (jump)->status == 0) (jump)->status = LUA_ERRMEM

/* number.rs: the same text as sprintf, but faster for integers. */
void larder_lua_format_number(char *buffer, double number);

#undef lua_number2str
#define lua_number2str(buffer, number) larder_lua_format_number(buffer, number)

/* The collector, which cannot be interrupted, searches the __mode string of each table's metatable. */
#ifdef lgc_c
#undef strchr
#define strchr(mode, letter) memchr(mode, letter, strnlen(mode, 64))
#endif

/* intern.rs defines luaS_newlstr, so Lua's own definition gets another name. */
#ifdef lstring_c
#define luaS_newlstr luaS_newlstr_unused
#endif
